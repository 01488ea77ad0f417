"""Arguments in; tables and progress out."""
