//! A profile summed by binary and function.
