# Every training and evaluation runs in its image. If there is none and none can be built, nothing runs.
software-deployment-method: apptainer
