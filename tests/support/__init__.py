"""What the tests share: a stub engine, and Ray clusters on this machine."""
