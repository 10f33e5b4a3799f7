//! Time by source line or basic block.
