"""`ams report`: one self-contained page that says whether AMS helped."""
