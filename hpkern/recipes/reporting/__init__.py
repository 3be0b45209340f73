"""What the reports of all recipes are made of. Each recipe's own sections are in its report.py."""
