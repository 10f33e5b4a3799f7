//! Times the lines of one function.
