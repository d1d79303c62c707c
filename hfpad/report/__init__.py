"""What a policy would cost, before any training: measuring it, and showing it."""
