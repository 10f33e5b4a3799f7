# Profiles are pushed to the Pyroscope of the Compose profile of that name.
listen: 127.0.0.1:9947
export:
  pyroscope: {url: "http://127.0.0.1:4040"}
