"""FeatureCloud apps: `python -m silomark.featurecloud APP`."""
