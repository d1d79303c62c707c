"""What hfpad knows about models."""
