"""From image and audio files to the pixels and samples that an encoder takes."""
