# Profiles stay in pilotlight's own history. Edits take effect without a restart.
listen: 127.0.0.1:9947
