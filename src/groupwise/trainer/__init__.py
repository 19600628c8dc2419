"""`Trainer`: its public calls, the built-in loop, and the function that builds it."""
