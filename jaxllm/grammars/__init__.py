"""Turns a schema, a regex, choices or a grammar into a checked llguidance matcher."""
