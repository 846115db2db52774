"""Constraints as token masks, and the check of a finished answer. It needs no Ray and no model."""
