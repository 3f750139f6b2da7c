"""Turns messages and tools into a request, and its tokens into thoughts, content and tool calls."""
