"""The pass: choosing samples, sharing them among ranks, and showing them to the audits."""
