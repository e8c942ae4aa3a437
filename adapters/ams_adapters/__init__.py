"""AMS for other people's libraries: one module each, importing its library only when it is imported itself."""
