"""What past releases did, and the tests that hold today's code to it."""
