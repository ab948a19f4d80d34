"""Commands and rendering. Decisions are made in `api` and below."""
