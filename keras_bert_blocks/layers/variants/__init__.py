"""What only some families compute, and two cheaper ways to score attention: tiles and folding."""
