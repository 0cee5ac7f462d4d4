# The config of scan.json and fleet.json.
probes:
  embedding: {indices: [8, 4096], tokens: hot, gradient: ones}
