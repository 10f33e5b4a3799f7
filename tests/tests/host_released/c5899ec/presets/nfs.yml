description: The NFS client's reads, writes, syncs and attribute look-ups
probes:
  - {function: nfs_file_read, module: nfs, slow: 100ms}
  - {function: nfs_file_write, module: nfs, slow: 100ms}
  - {function: nfs_file_fsync, module: nfs, slow: 100ms}
  - {function: nfs_getattr, module: nfs}
