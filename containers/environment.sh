# Apptainer reads this at each start of an image.
export PATH=/opt/env/bin:/usr/local/bin:/usr/bin:/bin LANG=C.UTF-8 PYTHONNOUSERSITE=1
