"""Where models come from: `kf.Model`, and an importer for each file format."""
