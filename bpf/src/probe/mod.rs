//! Times the calls of one function.
