"""The OpenAI API over HTTP (extra `server`). It only makes requests and reads their events."""
