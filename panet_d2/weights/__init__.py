"""Reading, converting and applying weights."""
