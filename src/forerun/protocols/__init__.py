"""Translates other programs' requests and responses, for the server and for batch files."""
