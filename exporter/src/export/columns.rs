//! A profile as a table of stacks, and as JSON.
