//! Machine code: instruction boundaries, branches and exits.
