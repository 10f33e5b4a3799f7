description: Opening, reading, writing, syncing, listing and removing files
probes:
  - {function: do_sys_openat2, slow: 50ms}
  # Reads and writes include pipes and terminals, which block for as long as they like.
  - {function: vfs_read, sample: 8}
  - {function: vfs_write, sample: 8}
  - {function: vfs_fsync_range, slow: 100ms}
  - iterate_dir
  - {function: vfs_unlink, slow: 50ms}
