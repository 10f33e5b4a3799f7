//! Line times as text, JSON and dot.
