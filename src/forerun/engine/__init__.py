"""The one loop, and the planner that decides what each pass holds."""
