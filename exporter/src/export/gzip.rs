//! Compression, at the level that costs the least CPU.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};

/// A gzip stream into memory, where writing cannot fail.
pub struct Gzip(GzEncoder<Vec<u8>>);

impl Default for Gzip {
    fn default() -> Self {
        Self(GzEncoder::new(Vec::new(), Compression::fast()))
    }
}

impl Gzip {
    /// Appends to the stream.
    pub fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).expect("a Vec takes any write");
    }

    /// The compressed bytes so far.
    pub fn written(&self) -> usize {
        self.0.get_ref().len()
    }

    /// The whole stream.
    pub fn finish(self) -> Vec<u8> {
        self.0.finish().expect("a Vec takes any write")
    }
}

/// `bytes` as one gzip stream.
pub fn compress(bytes: &[u8]) -> Vec<u8> {
    let mut stream = Gzip::default();
    stream.write(bytes);
    stream.finish()
}
