"""AMD's CDNA chips."""
