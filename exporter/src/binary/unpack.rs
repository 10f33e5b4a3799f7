//! Decompresses, and stops where the result would outgrow its room.

use std::io::Read;

use anyhow::{Result, ensure};
use ruzstd::decoding::FrameDecoder;

use super::NoRoom;

/// The decoder's window grows with the output, to twice its size at the most.
pub fn unpack_xz(packed: impl Read, room: usize) -> Result<Vec<u8>> {
    let (most, mut bytes) = (room / 3, Vec::new());
    lzma_rust2::XzReader::new(packed, false).take(most as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= most, NoRoom("compressed data"));
    bytes.shrink_to_fit();
    Ok(bytes)
}

/// Exactly `size` bytes.
pub(super) fn unpack_zlib(packed: &[u8], size: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size)?;
    flate2::Decompress::new(true).decompress_vec(packed, &mut bytes, flate2::FlushDecompress::Finish)?;
    ensure!(bytes.len() == size, "compressed data is not of its stated size");
    Ok(bytes)
}

/// Exactly `size` bytes. The decoder fills a window before it gives anything, and that may take `room`.
pub(super) fn unpack_zstd(packed: &[u8], size: usize, room: usize) -> Result<Vec<u8>> {
    let (mut decoder, mut bytes) = (FrameDecoder::new(), Vec::new());
    bytes.try_reserve_exact(size)?;
    decoder.set_max_window_size(room as u64 / 2);
    decoder.decode_all_to_vec(packed, &mut bytes)?;
    ensure!(bytes.len() == size, "compressed data is not of its stated size");
    Ok(bytes)
}
