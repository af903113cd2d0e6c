"""What the tracer asks of Python: the rules for callables, and the stand-ins for builtins."""
