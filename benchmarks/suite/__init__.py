"""The environments of `returns`: small compiled ones by family, ports of Gymnasium's, and outliers."""
