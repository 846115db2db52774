"""What the tests share: a stub engine, Ray clusters on this machine, and the choice of the quick tests."""
