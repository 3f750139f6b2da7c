"""Serves the OpenAI API over HTTP (extra `server`)."""
