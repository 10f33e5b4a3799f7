//! The timing of the receive path on this machine's kernel.

mod receive_anywhere;
