type: ssh
