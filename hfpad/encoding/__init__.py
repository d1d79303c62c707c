"""From texts to rows of ids, and from rows to a padded batch."""
