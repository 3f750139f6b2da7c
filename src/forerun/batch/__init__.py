"""Answers a file of prompts with a result per line, and resumes after a crash."""
