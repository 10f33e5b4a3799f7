description: The NFS server's requests, with its opens, writes and commits
probes:
  - {function: nfsd_dispatch, module: nfsd, slow: 100ms}
  - {function: nfsd4_open, module: nfsd}
  - {function: nfsd_vfs_write, module: nfsd}
  - {function: nfsd_commit, module: nfsd}
