# Kahneman-Tversky optimisation, on replies that are marked good or bad.
name: kto
