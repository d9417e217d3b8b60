"""Open-vocabulary object detectors behind one interface. `loading.load_detector` creates them."""
