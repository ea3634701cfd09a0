"""The ways in other than Python calls: the command line, batch jobs, the server and lm-eval."""
