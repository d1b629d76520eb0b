"""What a backend is asked to do: one record for each operation."""
