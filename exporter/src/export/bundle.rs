//! Files in one folder, as a `.tar.gz`.

use std::time::SystemTime;

use flate2::{Compression, write::GzEncoder};
use tar::{Builder, Header};

use crate::model::time::unix;

/// An archive in memory, where writing cannot fail.
pub struct Bundle {
    archive: Builder<GzEncoder<Vec<u8>>>,
    folder: String,
    time: SystemTime,
}

impl Bundle {
    /// Its files will unpack into `folder`, be dated `time`, and be readable by their owner alone.
    pub fn new(folder: String, time: SystemTime) -> Self {
        Self { archive: Builder::new(GzEncoder::new(Vec::new(), Compression::fast())), folder, time }
    }

    pub fn add(&mut self, path: &str, content: &[u8]) {
        let mut header = Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(unix(self.time).as_secs());
        let path = format!("{}/{path}", self.folder);
        self.archive
            .append_data(&mut header, path, content)
            .expect("the path is relative, and a Vec takes any write");
    }

    pub fn finish(self) -> Vec<u8> {
        self.archive.into_inner().and_then(GzEncoder::finish).expect("a Vec takes any write")
    }
}
