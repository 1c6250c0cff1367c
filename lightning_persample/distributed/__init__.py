"""What several ranks do together: summing gradients, and agreeing."""
