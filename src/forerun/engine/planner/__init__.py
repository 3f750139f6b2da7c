"""The planner, which decides how much to draft and which draft tokens to verify."""
