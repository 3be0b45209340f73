"""Reading the user's files.

`volumes` and `images` are built alike: files.py reads one file, and layouts/ finds the files of a
data set. The modules beside them serve both.
"""
