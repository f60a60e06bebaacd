"""What is behind the commands."""
